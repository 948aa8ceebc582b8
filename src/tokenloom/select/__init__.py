"""Decides which documents are in which split. Each selection is one module, and one line in `table.py`.

Some run when a store is made (`stored.py`), and the manifest lists what they leave. The others run when a recipe is
opened (`opened.py`): they see all its sources, work on a finished store too, and their results are cached.
"""
