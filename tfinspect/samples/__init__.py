"""From the rows of a batch back to the data that the user passed.

`tables` finds a row in dense arrays. Other data is read again batch by batch (`readers`,
`pipeline`), in `lots` that know where each row came from: by a scan from end to end, and after a
`fit` by `search`. `readback` decides whether a record gives a row, and `origins` finds the op of a
map that made a NaN.
"""
