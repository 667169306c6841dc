"""The program that holds a simulator in a runtime. A worker sends it there as source.

So these modules need only Python 3.7 and numpy, and import each other by relative names.
"""
