"""`read_csv`. Bytes become whole rows in `dialect`, and columns of text in `file`, which asks
`layout` for the header and any footer. `dtypes` then gives each column its type."""
