"""The matrix-vector mainloop (GEMV), for so few rows that the time goes to reading the weights.

A workgroup has a few columns, and its subgroups share their K. In each *round* a lane multiplies the vectors of weights
that it holds, and at once loads the next round's in their place. So weights never pass through shared memory, many are
always in flight, and the first are loaded before the previous kernel ends.

A subgroup stages its own part of the rows, in the order that the weights come in. Subgroups meet only at the end, when
they add up their sums in a fixed order.
"""
