"""A store on a Valkey or Redis server, which many machines can share."""
