"""Read the images that rows refer to.

`rows/images.py` finds the references in a row. Here, `fetching.py` gets each one's bytes, `decoding.py` turns those
into upright RGB pixels, and `loading.py` checks an image and gives it the form in which it is stored.
`folders.py` watches the folders that they came from.
"""
