"""A live, read-only page of what is lent and why.

`frame` gathers what the page shows, with `nodes` and `drains`. `latest` holds the newest frame for
`server`, which sends it to the browser. `static` is the page, served as it is written.
"""
