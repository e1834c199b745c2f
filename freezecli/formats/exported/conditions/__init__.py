"""What a program asks of its inputs: finding those conditions, dropping the needless ones, and wording them."""
