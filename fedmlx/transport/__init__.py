"""Moving packets: one small interface over MQTT or memory, and the embedded broker."""
