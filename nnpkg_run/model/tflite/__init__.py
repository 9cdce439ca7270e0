"""Read and edit tflite and circle models.

circle is the model format of Samsung's ONE compiler and of its runtime, onert. Its schema is a fork of tflite's, with
additional operators and types. TICO is ONE's converter from PyTorch to circle.
"""
