"""Works out what a machine costs beyond its listed price: its disk, its address, and changes in a spot price."""
