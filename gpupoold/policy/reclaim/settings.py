"""The `operator.reclaim` section of the overlay directory."""

import attrs

from gpupoold.api.schema.fields import Duration


@attrs.frozen
class ReclaimSettings:
    patience: Duration = 3  # for a scheduler to bind, nominate or refuse
    bind_timeout: Duration = 60  # that freed room waits for its tenant
    retry_after: Duration = 900  # until a tenant that left its room unused may have another drain
