"""The coordinator's side of the wire: sessions, presence, models out and updates in."""
