"""From a table of risks to a slope, an interval and a verdict; and curves to compare them with."""
