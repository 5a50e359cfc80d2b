"""Models behind one streaming interface.

A vendor is a row in `vendors`, a family of models is a row in `quirks`, a cloud is a function in `clouds`, and a field
that may be refused is a row in `refusals`. A protocol is a module that builds a request and reads events, with the
interface in `wire`; list it in `catalog` and in the type of the `api` key.

The rest is shared. `fitting` adapts a request to its model, `history` repairs the conversation, and `remote` sends it
and recovers from failures.
"""
