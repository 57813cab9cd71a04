"""The borrower's pod."""
