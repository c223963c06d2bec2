"""Reading from an object store: a real S3 server on loopback, with 30 ms added to each request.

    python -m benchmarks.stores --photos FOLDER [ROW ...]

Run it from the checkout, on Linux or macOS. It needs s3fs, and SeaweedFS's `weed` on the PATH or in
$JAXDATA_WEED. It measures the peers that are installed: grain, webdataset and datasets. Nothing but
127.0.0.1 is asked for anything.

Rows
  first     From calling the reader to the first batch, for 100 and 1,000 shards.
  bytes     What 1, 2 and 4 hosts fetch in one epoch, in which each record must come once.
  column    What is fetched for one column of 50.
  imagenet  Random crops of photographs in tars, from the first batch to the last of one epoch.
  peers     One epoch of parsed records, in batches on the host, from calling the reader.
  restart   The first batch of shuffled local shards, in a new process with the same cache folder.
  faults    The batches of a run with faults, beside those of a run without.

Method
  Hosts     Each is a new process with an empty cache folder. Times leave out the imports.
  Bytes     The proxy counts the bodies of all answers, listings included.
  Peers     Each runs in its own process, and with one and two workers for each core, which send
            their batches to it. The fastest counts. They get plain HTTP URLs, so they list and
            sign nothing. jaxdata gets the same URLs, and `s3://` too. It tries 4 and 16 lanes.
  Cores     The server and the proxy use the same cores as the loader.
"""
