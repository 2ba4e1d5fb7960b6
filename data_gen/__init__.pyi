from .generation import generate as generate
from .importing import import_file as import_file
from .inspection import check as check
from .well import export_well as export_well
