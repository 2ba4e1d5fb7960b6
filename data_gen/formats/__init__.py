"""Other programs' files, in and out.

Each outside layout has a module with `recognises(file)` and `read(file, request)`, and `layouts` lists them.
`physics` settles the equation and the times, `conversion` changes the frames, and `importing` writes the dataset.
"""
