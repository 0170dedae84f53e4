"""How admitted work reaches the replicas: the `dispatcher` decides, from what `replicas` knows of them."""
