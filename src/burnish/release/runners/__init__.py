"""Programs that use a release as its user would. They run in a process where burnish cannot be imported.

Each module has `run(folder, images, texts, options, device)`, which returns the outputs by name. A recipe's own
runners join this package, and import its helpers from `runners`.
"""
