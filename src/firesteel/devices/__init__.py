"""The back ends: each turns a schedule into machine code for one kind of device."""
