"""The wire formats that the server speaks, with a folder for each."""
