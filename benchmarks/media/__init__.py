"""Detection, speech and video beside their peers, on every core.

    python -m benchmarks.media --coco JSON FOLDER --peers PYTHON

PYTHON has torch, torchvision, torchaudio, torchcodec, librosa and albumentations.

Workloads
  mosaic  COCO's photographs are decoded to cover 640x640, flipped and joined in fours, with their
          boxes, in batches of 16. Peers run with four decodes for each sample, as is usual, and
          with the other rows of their batch, as jaxdata does.
  speech  Batches of 32 recordings of 10 s are in memory. They get 80 log-mel bands and SpecAugment.
  clips   16 frames, two apart, from a random start in 10 s of H.264 at 340x256.

A peer runs one process on each core. Their rates are added, so it pays nothing to deliver a batch.
Each figure is the median of three turns, and the sides take turns.
"""
