"""What a wire protocol must provide, and the pieces that protocols share. No I/O."""
