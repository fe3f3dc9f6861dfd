"""From a user's files to batches.

`files` finds them, `readers` and `columnar` read rows, and `rows` recognises each row's kind. `examples` tokenises
them and marks what is trained, with `chat` for conversations. `packing` fills sequences, `corpus` caches those, and
`batches` orders them and shares them out.
"""
