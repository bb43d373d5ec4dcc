"""Turner, Deisenroth and Rasmussen, *System identification in Gaussian process dynamical systems*.

Table 1 compares one-step forecasts of a simulated sinusoid and of daily snowfall at Whistler.
"""
