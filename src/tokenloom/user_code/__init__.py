"""Users' own functions and models: what identifies them, and how they are run."""

FORMS = "Give file.py:function, package.module:function, {function, args, version} or, from Python, any callable."
