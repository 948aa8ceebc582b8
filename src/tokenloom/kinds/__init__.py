"""The kinds of data. Each is one package with a subclass of `kind.Kind`, and one line in `table.py`.

Code outside this package never names a kind. The modules beside these two are shared by the encoders.
"""
