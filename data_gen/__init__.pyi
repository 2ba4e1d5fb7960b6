from .formats.importing import import_file as import_file
from .formats.well import export_well as export_well
from .generation import generate as generate
from .inspection import check as check
