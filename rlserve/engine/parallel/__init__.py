"""A replica of several ranks, for the setting `parallel`.

The first rank has the engine, the text encoders and the VAE. Its executor, in `leader`, sends commands over the `link`
to a `follower` on each further rank. Every rank has a `part` of the replica: the denoisers, whose weights `shards` may
spread over the ranks, or whose tokens `sequence` may split among them.
"""
