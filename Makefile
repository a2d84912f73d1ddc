GOLANGCI_LINT := bin/golangci-lint-v2.15.0/golangci-lint
NFPM := bin/nfpm-v2.48.0/nfpm

# The race detector needs cgo, and so a C compiler.
RACE := $(shell [ "$$(go env CGO_ENABLED)" = 1 ] && command -v "$$(go env CC)" >/dev/null && echo -race)

.PHONY: build demo test lint e2e wine cross simulation soak fuzz bench dist

build:
	CGO_ENABLED=0 go build -trimpath -ldflags='-s -w' -o bin/ ./cmd/certrotor

demo: build
	bin/certrotor demo

test:
	go test $(RACE) -timeout 30m ./...

lint: $(GOLANGCI_LINT)
	go vet -tags e2e ./... ./e2e/testdata/peer
	$(GOLANGCI_LINT) run ./... ./e2e/testdata/peer

# Takes the control plane from $K8S_BIN, else installs $K8S_VERSION with micromamba.
e2e:
	go test -tags e2e -count 1 -p 1 -timeout 40m ./e2e ./fake

wine:
	GOOS=windows go test -exec "$(CURDIR)/.ci/wine-exec" ./store ./reload ./trust/... ./internal/disk

cross:
	for platform in linux/arm64 darwin/arm64 windows/amd64; do \
	  CGO_ENABLED=0 GOOS=$${platform%/*} GOARCH=$${platform#*/} go build -trimpath ./... || exit; done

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

dist: $(NFPM)
	deploy/dist $(NFPM)

$(GOLANGCI_LINT):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(subst bin/golangci-lint-,,$(@D))

$(NFPM):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(subst bin/nfpm-,,$(@D))
