"""What requests can cost, what they are expected to cost, and how many of them the limits allow."""
