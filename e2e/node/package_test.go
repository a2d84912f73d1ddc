//go:build e2e && linux

package node

import (
	"os"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestPackages(t *testing.T) {
	isolate(t)
	cluster := controlplane.Start(t, controlplane.Options{})
	cluster.Kubectl("apply", "--kustomize", "../../deploy/bootstrap")
	bootstrap := cluster.BootstrapKubeconfig()
	install := func(t *testing.T, file, command string) host {
		h := boot(t, cluster.Bin)
		h.upload(file, "/tmp/package")
		h.upload(bootstrap, "/tmp/bootstrap.kubeconfig")
		h.run(command + " /tmp/package; install -m 640 -g certrotor /tmp/bootstrap.kubeconfig /etc/certrotor/")
		return h
	}
	const link = "/etc/systemd/system/multi-user.target.wants/certrotor.service"

	t.Run("a waiting agent holds up nothing, and reloads", func(t *testing.T) {
		h := install(t, deb, "dpkg --install")
		h.run("[[ ! -L " + link + " ]]; [[ $(systemctl is-active certrotor) == inactive ]]")
		h.run("systemctl enable certrotor; systemctl stop multi-user.target; systemctl start multi-user.target; systemctl is-active certrotor")
		h.expect("systemctl list-jobs", "No jobs")
		// There is no Node, so there can be no serving certificate.
		h.expect("systemctl show --property StatusText certrotor", "serving")
		h.await("[[ -f /var/lib/certrotor/kubelet-client-current.pem ]]")
		pid := h.mainPID("certrotor")

		ca := testpki.NewCA("ca")
		h.write("/etc/certrotor/ca.crt", ca.Cert)
		h.run(`echo 'trust: [{from: "file:/etc/certrotor/ca.crt", to: "file:/var/lib/certrotor/ca.crt"}]' >>/etc/certrotor/config.yaml; systemctl reload certrotor`)
		h.await("cmp /etc/certrotor/ca.crt /var/lib/certrotor/ca.crt")
		if _, err := h.try("echo 'node-nam: x' >>/etc/certrotor/config.yaml; systemctl reload certrotor"); err == nil || h.mainPID("certrotor") != pid {
			t.Errorf("a bad edit was accepted, or the agent restarted: %v", err)
		}
		h.expect("journalctl --unit certrotor", "node-name")
	})

	t.Run("the sandbox", func(t *testing.T) {
		h := install(t, deb, "dpkg --install")
		// Major 60 is reserved for experiments and has no driver, so an open that is let through finds no device.
		h.run(`mknod -m 666 /dev/tpmrm0 c 60 0; mknod -m 666 /dev/other c 60 1
			install -d -o certrotor /var/lib/kubelet/pki /var/lib/kubelet/other
			mkdir /etc/systemd/system/certrotor.service.d
			printf '[Service]\nExecStartPre=-%s\n' 'cat /dev/tpmrm0 /dev/other' 'touch /var/lib/kubelet/pki/a /var/lib/kubelet/other/a' >/etc/systemd/system/certrotor.service.d/probe.conf
			systemctl daemon-reload; systemctl start certrotor; [[ -f /var/lib/kubelet/pki/a && ! -f /var/lib/kubelet/other/a ]]`)
		h.expect("journalctl", "/dev/tpmrm0: No such device or address")
		h.expect("journalctl", "/dev/other: Operation not permitted")
	})

	t.Run("files for another user", func(t *testing.T) {
		h, pair := install(t, deb, "dpkg --install"), testpki.NewCA("ca").Leaf()
		h.write("/etc/certrotor/pair.pem", pair.Cert, pair.Key)
		h.write("/etc/certrotor/config.yaml", []byte("{tls-cert-file: /etc/certrotor/pair.pem, out-dir: /var/lib/certrotor/db, out-owner: nobody}"))
		h.run("systemctl start certrotor")
		h.expect("systemctl show --property StatusText certrotor", "CAP_CHOWN")
		dropIn, _, _ := strings.Cut(manual("signer", "Ask for a certificate"), "cat >>")
		h.run(dropIn + "systemctl daemon-reload; systemctl restart certrotor")
		h.awaitReadyAgent()
		// The agent cannot read the key back, and must not take that for damage.
		h.keeps("readlink /var/lib/certrotor/db/..data", func() { h.run("systemctl restart certrotor"); h.awaitReadyAgent() })
		h.expect("stat --dereference --format %U:%a /var/lib/certrotor/db/tls.key", "nobody:600")
	})

	t.Run("upgrade, remove and purge", func(t *testing.T) {
		h := install(t, os.Getenv("RELEASE_DEB"), "dpkg --install")
		h.run(`printf 'CERTROTOR_NODE_NAME=old-1\nCERTROTOR_ROTATE_SERVER_CERTIFICATES=false\n' >>/etc/default/certrotor; systemctl enable --now certrotor`)
		const state = "cat /etc/default/certrotor /var/lib/certrotor/kubelet-client-current.pem | sha256sum"
		pid, before := h.mainPID("certrotor"), h.run(state)
		h.upload(deb, "/tmp/package")
		h.run("dpkg --install /tmp/package </dev/null; systemctl is-enabled certrotor")
		h.awaitReadyAgent()
		h.expect("certrotor status", "system:node:old-1")
		if h.mainPID("certrotor") == pid || h.run(state) != before || h.run("systemctl show --property Type --value certrotor") != "exec" {
			t.Error("the old agent still runs, or its settings or certificate changed")
		}
		// The new agent still finds the bootstrap file that the old unit named.
		h.run("systemctl stop certrotor; rm -r /var/lib/certrotor; systemctl start certrotor")
		h.expect("certrotor status", "system:node:old-1")

		h.run("dpkg --remove certrotor; [[ ! -e /usr/bin/certrotor && -f /var/lib/certrotor/kubelet-client-current.pem && -f /etc/default/certrotor ]]")
		h.expect("systemctl is-active certrotor", "inactive")
		h.run("dpkg --purge certrotor")
		if left := h.run("find /etc /usr/share/doc /var/lib -path '*certrotor*' ! -path '*/dpkg/*'"); left != "/etc/certrotor\n/etc/certrotor/bootstrap.kubeconfig" {
			t.Errorf("the purge left:\n%s", left)
		}
	})

	t.Run("from an archive", func(t *testing.T) {
		h := boot(t, cluster.Bin)
		h.unpackArchive()
		h.upload(bootstrap, "/root/release/bootstrap.kubeconfig")
		h.run("cd /root/release\n" + manual("install", "Without a package") + manual("install", "A node"))
		h.expect("certrotor status", "system:node:node-1")
	})

	t.Run("rpm", func(t *testing.T) {
		// This host's systemd is not in rpm's database.
		const command = "rpm --nodeps --force-debian --upgrade --force"
		h := install(t, rpm, command)
		h.run("echo 'rotate-server-certificates: false' >>/etc/certrotor/config.yaml; systemctl enable --now certrotor")
		h.awaitReadyAgent()
		if files := h.run("rpm --query --configfiles --licensefiles certrotor"); !strings.Contains(files, "config.yaml") || !strings.Contains(files, "LICENSE") {
			t.Errorf("the package marks:\n%s", files)
		}
		h.run("rpm --erase certrotor; [[ ! -e /usr/bin/certrotor && ! -L " + link + " && -f /etc/certrotor/config.yaml.rpmsave && -d /var/lib/certrotor ]]")
		h.expect("systemctl is-active certrotor", "inactive")
	})
}
