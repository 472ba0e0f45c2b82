"""An authority for mutual TLS, by the commands of docs/security.md."""

import subprocess

from tests.support.processes import DEADLINE


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.certificate = self._make("ca")[0]

    def issue(self, *names):
        """Returns the variables that give a process a certificate with these DNS names."""
        signed = ("-CA", self.certificate, "-CAkey", self.folder / "ca.key")
        alternatives = "subjectAltName=" + ",".join(f"DNS:{name}" for name in names)
        extensions = ("-addext", alternatives, "-addext", "basicConstraints=CA:false")
        files = (self.certificate, *self._make(names[0], *signed, *extensions))
        kinds = ("CA", "CERT", "KEY")
        return {f"SHARDKEEP_TLS_{k}": str(file) for k, file in zip(kinds, files, strict=True)}

    def _make(self, name, *options):
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        files = ("-subj", f"/CN={name}", "-out", certificate, "-keyout", key)
        command = [*request.split(), *files, *options]
        subprocess.run(command, check=True, capture_output=True, timeout=DEADLINE)
        return certificate, key
