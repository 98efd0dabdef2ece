"""What a feed is doing at one step: its rows, their draws, and a picture of them."""
