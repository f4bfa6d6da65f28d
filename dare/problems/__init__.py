"""Targets, feature maps, designs and noise. Pure: keys in, arrays out."""
