from ._slic import slic as slic
