"""A stepper takes optimiser steps. There is one for each back end, and `select` chooses."""
