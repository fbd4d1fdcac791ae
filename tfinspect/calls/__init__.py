"""The life of one watched call: a fit, an evaluation, a prediction or a loop of the user's."""
