"""What every part needs: checks of Python types, errors, and registration with PyTorch."""
