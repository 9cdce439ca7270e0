"""Read and write nnpackages.

An nnpackage is the model container of onert, the runtime of Samsung's ONE project. It is a directory, or a zip of one,
with model files and a JSON file `metadata/MANIFEST` that lists them. It may also have a config file, and *goldens*
(recorded inputs and expected outputs) in `metadata/tc`.
"""
