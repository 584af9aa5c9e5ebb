"""What a machine costs by the hour beyond its listed price: its disk, its address, and a spot price that moves."""
