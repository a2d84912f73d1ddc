GOLANGCI_LINT := bin/golangci-lint-v2.15.0/golangci-lint
NFPM := bin/nfpm-v2.48.0/nfpm
APIDIFF := bin/apidiff-v0.0.0-20261211212107-2c960c75c82f/apidiff
export HELM ?= $(CURDIR)/bin/helm-4.2.0/bin/helm
RELEASE := 70e382d
# The oldest package that must upgrade.
FIRST_PACKAGE := 12587d7

# Each set of build flags compiles client-go again, so the targets share as few
# as they can. Only "make lint" vets, which analyses all dependencies too.
TEST := go test -vet=off

# The race detector needs cgo, and so a C compiler.
RACE := $(shell [ "$$(go env CGO_ENABLED)" = 1 ] && command -v "$$(go env CC)" >/dev/null && echo -race)

.PHONY: build demo reference test test-oldest lint apidiff e2e e2e-node wine cross simulation soak fuzz bench dist image

build:
	CGO_ENABLED=0 go build -trimpath -ldflags='-s -w' -o bin/ ./cmd/certrotor

demo: build
	bin/certrotor demo

reference:
	$(TEST) ./cmd/certrotor -run '^TestTheReferenceIsCurrent$$' -update

test:
	@missing=$$(for need in openssl:openssl ssh-keygen:openssh-client swtpm:swtpm tpm2_getcap:tpm2-tools; do command -v $${need%:*} >/dev/null || printf ' %s' $${need#*:}; done; \
	  ls "$$(openssl info -modulesdir 2>/dev/null)"/tpm2.* >/dev/null 2>&1 || printf ' tpm2-openssl libtss2-tcti-swtpm0'); \
	  [ -z "$$missing" ] || { echo "The tests need more programs. On Debian or Ubuntu: sudo apt-get install$$missing" >&2; exit 1; }
	$(TEST) $(RACE) -timeout 30m ./...

# The tests need newer tools than go.mod names, which would raise them in every importer.
# client-go v0.34's own manager hangs under testing/synctest, so one comparison with it cannot run.
test-oldest:
	.ci/raised
	GOWORK=off go build ./...
	mkdir -p bin && cp go.mod bin/oldest.mod && cp go.sum bin/oldest.sum
	GOWORK=off go get -modfile bin/oldest.mod github.com/rogpeppe/go-internal@v1.16.0 pgregory.net/rapid@v1.3.0
	GOWORK=off $(TEST) -modfile bin/oldest.mod -short -skip TestNeverWorseOffThanClientGo ./...

apidiff: $(APIDIFF)
	.ci/apidiff $(APIDIFF) $(RELEASE)

lint: $(GOLANGCI_LINT)
	go vet -tags e2e ./... ./e2e/testdata/peer ./e2e/testdata/nodes
	$(GOLANGCI_LINT) run ./... ./e2e/testdata/peer ./e2e/testdata/nodes

# Takes the control plane from $K8S_BIN, else installs $K8S_VERSION with micromamba.
e2e: $(HELM)
	$(TEST) -tags e2e -count 1 -p 1 -timeout 40m ./e2e ./fake

# Needs root, for hosts with systemd and a kubelet in namespaces of their own. Most of its 45 minutes go to the
# cluster that kubeadm makes. FLAGS=-skip=Kubeadm leaves that out, and FLAGS='-v -run=Kubeadm' shows its figures.
e2e-node: $(HELM)
	RELEASE=$(FIRST_PACKAGE) NFPM=$(CURDIR)/$(NFPM) e2e/node/run $(FLAGS)

wine:
	GOOS=windows $(TEST) -trimpath -exec "$(CURDIR)/.ci/wine-exec" ./store ./reload ./trust/... ./internal/disk ./hostkey ./internal/agent/deliver

# The command imports every package that has code for one platform.
cross:
	for platform in linux/arm64 darwin/arm64 windows/amd64; do \
	  CGO_ENABLED=0 GOOS=$${platform%/*} GOARCH=$${platform#*/} go build -trimpath -o /dev/null ./cmd/certrotor || exit; done

simulation:
	go test ./manager -run '^TestSimulation$$' -count 1 -timeout 2h -rapid.checks 10000

soak:
	SOAK_ROTATIONS=10000 go test ./manager -run '^TestSoak$$' -count 1 -v

FUZZTIME := 20s
fuzz:
	grep -r '^func Fuzz' --include '*_test.go' . | sed -E 's|/[^/]*:func ([A-Za-z0-9]+).*| \1|' | while read -r package target; do \
	  go test $$package -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 1x || exit; done

BENCH := .
bench:
	go test -tags e2e -run '^$$' -bench '$(BENCH)' -benchtime 1x -timeout 1h ./e2e

# PLATFORMS, such as linux/amd64, narrows either.
dist: $(NFPM)
	deploy/dist archives $(NFPM)

image:
	deploy/dist image

$(CURDIR)/bin/helm-%/bin/helm:
	micromamba create --yes --quiet --prefix $(CURDIR)/bin/helm-$* --channel conda-forge kubernetes-helm=$*

$(APIDIFF):
	GOBIN="$(CURDIR)/$(@D)" go install golang.org/x/exp/cmd/apidiff@$(subst bin/apidiff-,,$(@D))

$(GOLANGCI_LINT):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(subst bin/golangci-lint-,,$(@D))

$(NFPM):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(subst bin/nfpm-,,$(@D))
