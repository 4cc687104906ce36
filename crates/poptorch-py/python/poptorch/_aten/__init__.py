"""ATen's operators, mapped onto the builder's. Importing a family enters it in `table`."""

from . import arithmetic as arithmetic
from . import creation as creation
from . import scalars as scalars
from . import views as views
