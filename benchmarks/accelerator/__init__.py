"""Checks and measures jaxdata on this machine's accelerator, within eight minutes.

    python -m benchmarks.accelerator [--photos FOLDER]

Run it from the checkout. It needs jaxdata's dependencies apart from tfds, uses no network, and
installs nothing. It runs on the GPUs or TPUs that JAX sees, up to eight. With none, it runs on
eight CPU devices, at smaller sizes. It writes results.json and results.md after every step, and
exits with 1 if jaxdata failed or disagreed with the CPU.

Method
  Order      The most telling parts run first, each within a share of the time. Steps that do not
             fit in it run at the end, if time is left. One that fails or hangs is recorded.
  Processes  Only one is alive at a time, so it has the whole card. JAX's sides share one.
  Agreement  Each pipeline runs on one CPU device, and then on the devices: resident, not resident,
             and resumed from the CPU's state. Integers must be equal, and floats are "close"
             within 1e-4. Ops on float images, and the four that draw from a normal or a Beta
             distribution, may be a level off, and further in 2% of an example's values.
             Crops with `host=False` are compared with the host's, and may be four levels off.
  Photos     `imagenet` and `imagenet_cached` each run on the host and with `host=False`, which
             decodes on a GPU if the extra `nvjpeg` is installed. The rate is that of later epochs,
             when every file has been checked for damage.
  Rate       The median of up to three turns, after compiling. The consumer asks for two more
             batches before it waits for one, so the device is not idle on its account, and the
             clock stops when the last is ready. A peer keeps its fastest setting, and its batches
             are left where it makes them. Files are read from the system's cache.
  Memory     The most that JAX has in use on one device just after a batch is taken, less what it
             had before the step. It includes the batches that the consumer holds.
  ResNet-50  In bfloat16, with SGD and momentum. "Waiting" is the share of time from the end of a
             step until the next batch is ready. "Slower" compares the usual asynchronous loop
             with that loop on a fixed batch, so it also counts the device's time for augmenting.
"""
