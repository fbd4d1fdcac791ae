"""Find out, by experiment, why a call with no NaN does not learn as it should.

Each module waits for a cheap sign, such as a level loss, and only then runs steps on the bench.
What it finds is a `Concern`, which is plain data.
"""
