"""Commands that measure speed, plan memory, talk to a server and start a plugin."""
