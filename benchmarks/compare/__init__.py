"""jaxdata beside the loaders that you would use instead.

    python -m benchmarks.compare --data FOLDER

Run it from the checkout, on Linux or macOS, after `pip install ".[bench]"`. It writes results.json,
results.md and chart.png. The first run installs each peer in an environment of its own (10 GB).

The data folder may hold any of these. Without it, `mnist` runs on the embedded sample.
  fashion_mnist/   the four gzipped IDX files, as published
  cifar10/*.bin    CIFAR-10's binary records, which are repeated up to 50,000
  photos/          JPEG photographs, of which the first 1,000 are used

To see whether a change made jaxdata slower, give an interpreter that has the old one installed:

    python -m benchmarks.compare --data FOLDER --loaders jaxdata --baseline OLD/bin/python

For a GPU, use `python -m benchmarks.accelerator`, which runs the same pipelines.

Method
  Settings  Each peer tries a few (workers, decoders) on each workload, and keeps the fastest.
  Turns     Each loader has a new process for each workload. They take turns, and those that wait
            are stopped with their workers. A consumer never pauses while its process runs, so no
            turn starts with more prefetched than usual.
  Rate      The median of the turns. The consumer waits for every batch. jaxdata's are on JAX's
            device, and a peer's are left where it makes them. A ratio is the median, over the
            rounds, of two rates in the same round.
  First     From building the pipeline to the first batch, with compilation and without imports.
  CPU       Of the process and its workers, for each example.
  Memory    The process's peak resident size, plus the most that its workers alone held at the end
            of a turn. It includes the libraries and the caller's copy of the data.
  Same work A sample of each loader's output is compared with jaxdata's.
  Training  A small Flax network, for one epoch spread over the rounds, with JAX's asynchronous
            dispatch. Waiting is measured on further steps that are each run to their end, so that
            the time until the next batch is on the device cannot be the step's.
"""
