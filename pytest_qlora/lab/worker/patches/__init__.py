"""Replacements for parts of other libraries, in one module for each library.

Import only the module that you need: a worker on the plain stack must not import TRL.
`lab/worker/private_names.py` lists the private names that workers replace or read.
"""
