#!/bin/sh
exec sh /recipes/java/prepare.sh
