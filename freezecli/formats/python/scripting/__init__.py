"""The second way from code to a program: as TorchScript, through the lifter, which takes both arms of a branch."""
