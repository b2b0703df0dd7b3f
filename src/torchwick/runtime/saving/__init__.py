"""Where released versions of torchwick kept the file format. Their pickles still name it."""
