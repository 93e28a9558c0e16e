"""Support code for the seven top-level modules. docs/architecture.md lists the packages and their import order."""
