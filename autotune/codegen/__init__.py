"""From a candidate to a kernel: a folder with its source, its cubins and its launch plan."""
