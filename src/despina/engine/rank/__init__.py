"""The process of one rank: its sockets, its loop and its collectives."""
